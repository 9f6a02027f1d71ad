//! Moving records to the name and scope that their plugin has now.
