"""Terminal output, tables, plots and the sweep report."""
