"""Ways of running a plan. `choose.py` picks one."""
