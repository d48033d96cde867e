# Print what launchers and sweepers say, such as where jobs went and which parameters were best.
version: 1
disable_existing_loggers: false
handlers:
  console: {class: logging.StreamHandler, stream: "ext://sys.stdout"}
loggers:
  hydra_plugins: {level: INFO, handlers: [console], propagate: false}
root: {}  # Hydra applies nothing without this key
