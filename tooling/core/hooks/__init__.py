"""Coding agents' hooks: each application's payloads and answers, and the five tools that stand for their own."""
