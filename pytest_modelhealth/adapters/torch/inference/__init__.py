"""Works out the inputs, targets and loss that the user did not give."""
