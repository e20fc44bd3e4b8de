"""Attribution, diversity, sweeps over settings, and the choice of sigma."""
