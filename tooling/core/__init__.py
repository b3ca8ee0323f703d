"""Pure decisions and formats. Nothing here imports Django or touches the network."""
