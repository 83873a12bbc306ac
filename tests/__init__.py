import gc

# For the workers that tests start: full collections take a fifth of a framework's import, and free nothing.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
