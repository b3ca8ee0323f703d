"""`toolcrib demo`: a real upstream and scripted agents. All that the console then shows has really happened."""
