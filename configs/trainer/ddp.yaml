# Several processes that share each batch: one for each GPU, or for each CPU core.
devices: 2
