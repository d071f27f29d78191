-- For PostgreSQL alone: what replicas share besides the books.

-- A process counts up its beat for as long as it lives.
CREATE TABLE leases (
    process TEXT NOT NULL PRIMARY KEY,
    beat BIGINT NOT NULL
);

-- The last minute's requests. A crash of the database forgets them, which costs less than logging each.
CREATE UNLOGGED TABLE arrivals (
    account TEXT NOT NULL,
    bucket BIGINT NOT NULL,
    number BIGINT NOT NULL,
    expires TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (account, bucket, number)
);
CREATE INDEX arrivals_by_expiry ON arrivals (expires);

-- Counts a request and returns null, or returns the seconds until it would be within `most` a minute.
CREATE FUNCTION arrive(who TEXT, kind BIGINT, most BIGINT) RETURNS DOUBLE PRECISION LANGUAGE plpgsql AS $$
DECLARE
    own BIGINT;
    wait INTERVAL;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(who, kind));
    SELECT COALESCE(MAX(number), 0) + 1 INTO own FROM arrivals WHERE account = who AND bucket = kind;
    SELECT expires - clock_timestamp() INTO wait FROM arrivals WHERE account = who AND bucket = kind AND number = own - most;
    IF wait > INTERVAL '0' THEN
        RETURN EXTRACT(EPOCH FROM wait);
    END IF;
    INSERT INTO arrivals VALUES (who, kind, own, clock_timestamp() + INTERVAL '1 minute');
    RETURN NULL;
END
$$;
