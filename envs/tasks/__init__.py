"""Tasks: their files, their graders, and which of them are held out."""
