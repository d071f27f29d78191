use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use tallow_api::{Capabilities, ModelInfo, ModelList};
use tallow_chat::{Error, ErrorKind};
use tallow_service::{Account, JsonSupport, Metering, ServedModel};

use crate::{App, Refusal};

pub async fn list(State(app): State<App>, Extension(account): Extension<Account>) -> Result<Json<ModelList>, Refusal> {
    Ok(Json(app.service.models(&account)?.map(|model| describe(model, &app)).collect()))
}

pub async fn one(
    State(app): State<App>,
    Extension(account): Extension<Account>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelInfo>, Refusal> {
    let Path(id) = id.map_err(Error::invalid)?;
    let model = app.service.models(&account)?.find(|model| model.card.answers_to(&id));
    let model = model.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("unknown model: {id}")))?;
    Ok(Json(describe(model, &app)))
}

fn describe(model: &ServedModel, app: &App) -> ModelInfo {
    let capabilities = Capabilities {
        json_schema: model.card.response_format == JsonSupport::JsonSchema,
        response_format: model.card.response_format != JsonSupport::None,
        tools: true,
        reasoning: model.format().reasons(),
        vision: model.sees(),
        web_search: app.service.searches(),
    };
    let mut info = ModelInfo::new(&model.card.id, model.created, model.context_length(), capabilities);
    (info.price, info.search_price) = (model.card.price, model.card.search_price);
    if model.card.metering == Metering::PerCall {
        info.metering = "per_call";
    }
    info
}
