"""From a batch with advantages to new weights: a scorer, a loss and a placement."""
