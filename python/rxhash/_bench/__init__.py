"""Measures rxhash against its peers. `rxhash bench` and the scripts in benches/ share this."""
