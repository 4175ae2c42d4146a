"""Methods that propose draft trees."""
