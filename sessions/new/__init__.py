"""From a file of data to a run's settings: what `tiller new` and the app's `n` propose, ask and write."""
