"""The parts of `gpu_check.py` and `gpu_pack.py`."""
