"""`shell(text)`: `words` reads quotes and expansions, `syntax` finds the commands, and `commands` what they start."""
