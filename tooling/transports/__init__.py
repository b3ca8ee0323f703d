"""The ways to reach the code behind a tool. Nothing here touches the database."""
