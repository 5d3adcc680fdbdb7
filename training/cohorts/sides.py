"""From a colorectal site to a side, as in Hezi et al.

Right is the caecum to the hepatic flexure, and left the splenic flexure to the rectum. The
transverse colon, and a site that isn't specified, have no side.
"""

import re

from eigenslide.store.tables import is_missing

_SITES: dict[str | None, str] = {
    "right": "right, r, rt, rcc, proximal, cecum, caecum, coecum, cecal, caecal, ileocecal,"
    " ileocaecal, ileocecal valve, ileocaecal valve, ascending, ascendens, hepatic,"
    " hepatic flexure, right flexure, right colic flexure, c180, c182, c183",
    "left": "left, l, lt, lcc, distal, splenic, splenic flexure, left flexure, left colic flexure,"
    " descending, descendens, sigmoid, sigmoideum, sigma, rectosigmoid, recto sigmoid,"
    " rectosigmoideum, rectum, rectal, upper rectum, mid rectum, middle rectum, lower rectum,"
    " c185, c186, c187, c19, c199, c20, c209",
    None: ", transverse, transversum, proximal transverse, mid transverse, distal transverse,"
    " appendix, overlapping, overlapping lesion, overlapping sites, both, multiple,"
    " c18, c181, c184, c188, c189",
}
_SIDES = {site.strip(): side for side, sites in _SITES.items() for site in sites.split(",")}
_FILLER = re.compile(
    r"\b(colon|colorectal|hemicolon|large (bowel|intestine)|junction|sided?|of|the|nos"
    r"|unspecified|malignant neoplasm|tumou?r|cancer)\b"
)
_ICD_CODE = re.compile(r"\b(c\d\d)[.,]?(\d?)\b")


def side_of(site: str) -> str | None:
    """Give "left", "right" or None. Raises KeyError for a spelling that isn't known."""
    if is_missing(site):
        return None
    text = site.casefold()
    if codes := _ICD_CODE.findall(text):
        sides = {_SIDES["".join(code)] for code in codes}
        return sides.pop() if len(sides) == 1 else None
    return _SIDES[" ".join(_FILLER.sub("", re.sub(r"[\W_]+", " ", text)).split())]
