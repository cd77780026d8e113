"""Pure mathematics: schedules, Gaussian divergences and observation likelihoods."""
