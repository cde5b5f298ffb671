"""What one worker holds: its optimizers, the anchors, and how these are shown and saved."""
