"""What slows a trace or a job, and what a change would save."""
