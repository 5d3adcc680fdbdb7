from .feature_set import FeatureSet as FeatureSet
from .feature_store import FeatureStore as FeatureStore
from .recipe import Recipe as Recipe
from .records import Bag as Bag
from .records import SlideRecord as SlideRecord
from .similar import similar_tiles as similar_tiles
