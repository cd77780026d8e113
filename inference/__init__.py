"""Scripts that fit the models in `models/`. Each runs as `python inference/<name>.py`."""
