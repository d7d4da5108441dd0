"""Messages to tokens and back, through a model's chat template."""
