#!/usr/bin/env python
from console.cli import manage

if __name__ == "__main__":
    manage()
