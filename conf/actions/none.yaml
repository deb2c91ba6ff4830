# No stages.
{}
