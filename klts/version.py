"""The version of the package, and of the files that it writes."""

VERSION = "0.3.0"
# Raised only together with a migration for samples, sweep directories and training checkpoints.
FORMAT_VERSION = 2
