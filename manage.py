#!/usr/bin/env python
from console.management.program import manage

if __name__ == "__main__":
    manage()
