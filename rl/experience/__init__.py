"""Where a step's episodes come from: played now, played ahead, a buffer or a file."""
