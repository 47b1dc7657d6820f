"""From rows and conversations to tokens, and each token's weight in the loss."""
