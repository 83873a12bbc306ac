"""Short training scripts to copy from; `tb-layerview demo` runs some of them."""
