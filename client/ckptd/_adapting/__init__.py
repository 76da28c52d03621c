"""The parts of `ckptd.adapter`, the interface that adapters are written against."""
