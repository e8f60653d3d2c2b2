"""What the commands show: results, status, logs, plots and diagrams."""
