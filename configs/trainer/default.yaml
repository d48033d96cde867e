# One process.
{}
