"""Is the model really better? `building` answers as data, which `sections` puts in words for every face."""
