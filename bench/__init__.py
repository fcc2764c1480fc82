"""Times pallas_attn beside its peers. Run `python -m bench --help`."""
