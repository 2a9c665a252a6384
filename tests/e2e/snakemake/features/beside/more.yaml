second: from the command line
