"""Importing this has DeepSpeed reduce through gloo. Its own kernel for that takes over a minute to compile.

As a script, it runs the script that its arguments name.
"""

import runpy
import sys

import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
