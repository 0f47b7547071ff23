"""The scripts that make the weights this project ships. Run them from the repository root: see README.md."""
