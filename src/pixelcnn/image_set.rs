//! A PixelCNN's training images with their conditions, and the batches that they give.

use tch::{Kind, Tensor};

use super::PixelCnn;
use super::conditioning::{Conditioner, Conditions};
use super::config::{Arch, Config};
use super::recipe::{self, Extent};
use crate::backend::replay::{Inputs, upload_all};
use crate::error::{Result, ensure};
use crate::nn::Mode;
use crate::random::{self, Purpose, Stream};
use crate::text::captions::Ownership;
use crate::train::images::Examples;
use crate::train::{Dataset, Run};

pub struct ImageSet {
    images: Examples,
    /// One per image or, with `ownership`, one per caption.
    conditions: Option<Examples>,
    ownership: Option<Ownership>,
    pub flip: bool,
    /// The height and width of a batch.
    pub size: [i64; 2],
    pub extent: Extent,
}

impl ImageSet {
    pub fn new(data: &Dataset, flip: Option<bool>, extent: Option<Extent>, run: &Run) -> Result<Self> {
        let images = data.images()?;
        let (count, height, width, _) = images.size4().expect("a batch of images");
        Ok(Self {
            images: Examples::new(images, run.device),
            conditions: None,
            ownership: None,
            flip: flip.unwrap_or(false),
            size: [height, width],
            extent: extent.unwrap_or(Extent {
                examples: count as usize,
                pixels: height * width,
                changes: false,
                are_crops: false,
            }),
        })
    }

    /// Adds the conditions of `data`, and returns them with any captions embedded.
    pub fn take_conditions(&mut self, data: &Dataset, conditioner: &Conditioner, run: &Run) -> Result<Option<Tensor>> {
        let (values, ownership) = conditions_of(data, conditioner, run.precision)?;
        self.conditions = values.as_ref().map(|values| Examples::new(values, run.device));
        self.ownership = ownership;
        Ok(values)
    }

    /// Has `forward` compute batch norm's statistics afresh. Running ones trail the weights, badly so in a short run.
    pub fn calibrate(&self, arch: Arch, run: &Run, forward: impl Fn(&Tensor, Option<&Tensor>, Mode) -> Tensor) {
        if arch != Arch::SingleStack {
            return;
        }
        let _guard = tch::no_grad_guard();
        let batch_size = recipe::plan(arch, self.extent, run).batch_size.min(64);
        for pass in 0..4 {
            let rng = &mut random::stream(run.seed, Purpose::Calibration, pass);
            let batch = random::integers(rng, batch_size as i64, self.extent.examples as i64);
            let (images, conditions) = self.take(&upload_all(&self.random_inputs(&batch, None, rng), run.device));
            drop(forward(&images, conditions.as_ref(), Mode::calibration(run.precision, pass)));
        }
    }

    /// Where only a sample of the examples is stored, the indices of some of those, which fed ones will replace.
    pub fn stored(&self, batch: &Tensor) -> Tensor {
        batch.remainder(self.images.count() as i64)
    }

    /// The host's part of a step, with the dropout of any `network`.
    pub fn random_inputs(&self, batch: &Tensor, network: Option<&PixelCnn>, rng: &mut Stream) -> Inputs {
        let batch = &self.stored(batch);
        let count = batch.size()[0];
        let owners = self.ownership.as_ref();
        let rows = owners.map_or_else(|| batch.shallow_clone(), |owners| Tensor::from_slice(&owners.pick(batch, rng)));
        let inputs = [
            ("images", Some(self.images.pick(batch))),
            ("conditions", self.conditions.as_ref().map(|all| all.pick(&rows))),
            ("mirrored", self.flip.then(|| random::bytes(rng, &[count, 1, 1, 1]).ge(128))),
            ("dropout", network.and_then(|network| network.dropout_noise(count, rng))),
        ];
        inputs.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }

    /// See `Objective::fresh_inputs`. Conditions that `fresh` lacks stay as they are stored.
    pub fn fresh_inputs(
        &self,
        fresh: &Dataset,
        config: &Config,
        conditioner: Option<&Conditioner>,
        precision: Kind,
        rng: &mut Stream,
    ) -> Result<Inputs> {
        config.check_values(fresh.images()?)?;
        let mut inputs = Inputs::from([("fresh images", self.images.alike(fresh.images()?)?)]);
        if let Some(conditioner) = conditioner.filter(|_| fresh.0.contains_key("conditions"))
            && let (Some(values), ownership) = conditions_of(fresh, conditioner, precision)?
        {
            let picked =
                ownership.map(|owners| Tensor::from_slice(&owners.pick_for_all(rng)).to_device(values.device()));
            inputs.insert(
                "fresh conditions",
                picked.map_or(values.shallow_clone(), |rows| values.index_select(0, &rows)),
            );
        }
        Ok(inputs)
    }

    /// Int64 images and their conditions, from what `random_inputs` gave.
    pub fn take(&self, inputs: &Inputs) -> (Tensor, Option<Tensor>) {
        let images = self.images.rows_unless(inputs.get("fresh images"), &inputs["images"]).to_kind(Kind::Int64);
        let conditions =
            self.conditions.as_ref().map(|all| all.rows_unless(inputs.get("fresh conditions"), &inputs["conditions"]));
        let Some(mirrored) = inputs.get("mirrored") else { return (images, conditions) };
        // A map turns with its image.
        let turn = |x: Tensor| if x.dim() == 4 { x.flip(2).where_self(mirrored, &x) } else { x };
        (turn(images), conditions.map(turn))
    }
}

/// Checked, with a row for each image or, embedded, for each caption.
fn conditions_of(
    data: &Dataset,
    conditioner: &Conditioner,
    precision: Kind,
) -> Result<(Option<Tensor>, Option<Ownership>)> {
    let (count, height, width, _) = data.images()?.size4().expect("a batch of images");
    if let Some((captions, text)) = data.texts("conditions").zip(conditioner.text.as_ref()) {
        let ownership = Ownership::new(&data.counts()?, count, captions.len())?;
        return Ok((Some(text.embed(captions, precision, |_| Ok(()))?), Some(ownership)));
    }
    let values = data.tensor("conditions");
    let given = values.map_or(Conditions::None, |values| Conditions::Values(values.shallow_clone()));
    conditioner.check(&given, count, [height, width])?;
    ensure!(values.is_none_or(|values| values.size()[0] == count), "training needs one condition for each image");
    Ok((values.map(Tensor::shallow_clone), None))
}
