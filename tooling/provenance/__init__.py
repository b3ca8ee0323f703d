"""Remember what each session has read, so that rules and approvers can tell where a value came from."""
