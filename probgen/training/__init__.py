"""The tuned training path behind `probgen.fit`."""
