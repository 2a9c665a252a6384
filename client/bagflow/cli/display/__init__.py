"""What the commands print: tables, progress, the output of tasks and the dashboard."""
