"""Each row's log-likelihood or bound, with its error."""
