"""The mathematics: a page per topic, with its properties beside it. Start at README.md."""
