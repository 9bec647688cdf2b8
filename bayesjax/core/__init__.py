"""What algorithms and models share: densities, Gaussians, findings and the policy on costs."""
