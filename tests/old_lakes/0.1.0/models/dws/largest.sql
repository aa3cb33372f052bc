select user_id, id, amount from ods.orders
qualify row_number() over (partition by user_id order by amount desc) = 1
