# Muon for the hidden matrices, scaled to AdamW's update size so that rates carry over, and AdamW for the rest.
name: muon
