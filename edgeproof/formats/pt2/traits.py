from edgeproof.formats.traits import Traits


class Pt2(Traits):
    name = package = "pt2"
    pattern = "*.pt2"
    library = "pytorch"
    declares_context = True
    has_fallback = True
