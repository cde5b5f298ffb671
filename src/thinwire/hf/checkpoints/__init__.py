"""The trainers' `checkpoint-N` folders: saved whole on every disk, and verified before they are loaded."""
