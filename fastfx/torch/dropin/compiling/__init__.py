"""What Dynamo, AOTAutograd and Inductor themselves do most often."""
