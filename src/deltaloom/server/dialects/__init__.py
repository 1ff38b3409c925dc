"""Each API reads its body into a `Job`, whose writer turns pieces and replies into that API's JSON."""
