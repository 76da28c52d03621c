"""One folder for each framework. They use only `ckptd` and `ckptd.adapter`, as an outside adapter would."""
